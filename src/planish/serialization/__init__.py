"""The engine file: its format, its migrations, and how it is read and written."""
