"""`apex doctor`: checks a machine, and can prove a device."""
