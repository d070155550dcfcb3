"""Running a GPU's executable. Nothing here imports planish's compiler."""
