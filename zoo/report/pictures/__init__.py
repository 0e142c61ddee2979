"""Pictures. `canvas`, `files`, `names` and `narrow` serve any page, and import no torch."""
