"""What this process runs on: its device, its launcher and children, and the other ranks."""
