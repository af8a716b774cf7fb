"""The parts of the store: its tables, its files, its migration and its erasing."""
