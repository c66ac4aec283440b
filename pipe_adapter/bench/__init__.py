"""``pipe-adapter bench``. The command and its file formats are public; these modules are not."""
