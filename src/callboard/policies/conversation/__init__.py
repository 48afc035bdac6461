"""The rules of a conversation: what is said to the user, their consent, signing in, and hand-overs."""
