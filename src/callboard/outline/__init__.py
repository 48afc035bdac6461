"""What can be known of a node without running it: its types, its parts and its picture."""
