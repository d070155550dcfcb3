"""Running a CPU's executable. Nothing here imports the compiler."""
