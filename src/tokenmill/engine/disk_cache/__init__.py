"""The prefix cache's second level, on disk. The engine's thread never touches a file."""
