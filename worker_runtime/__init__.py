"""What a worker is whatever its role: its pool, transfers, step loop and link."""
