"""Looking into engine files, and changing them."""

import json
import zipfile


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def edit_manifest(path, void_code=False, **changes):
    edited = {name: b"void" if void_code and name.startswith("code/") else data for name, data in members(path).items()}
    edited["manifest.json"] = json.dumps(json.loads(edited["manifest.json"]) | changes)
    with zipfile.ZipFile(path, "w") as archive:
        for name, contents in edited.items():
            archive.writestr(name, contents)
