"""What every layer uses: findings, files, masking secrets, units, and subprocess calls."""
