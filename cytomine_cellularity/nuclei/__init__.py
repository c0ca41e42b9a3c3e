"""Finding nuclei: the table that holds them, their classes, and the methods that fill it."""
