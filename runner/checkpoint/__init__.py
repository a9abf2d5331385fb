"""Named components in files: saving, loading and exporting them, and reading `weights=`."""
