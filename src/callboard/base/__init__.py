"""What any part may use: errors, JSON values, options, threads, text and YAML."""
