"""What every process shares: settings, membership, channels, metrics and logs."""
