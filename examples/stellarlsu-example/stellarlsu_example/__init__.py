"""Example plugins for stellarlsu, each in its own module so that it is imported separately."""
