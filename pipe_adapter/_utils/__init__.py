"""What every part needs: errors, files, accelerators, and torch's versions and private names."""
