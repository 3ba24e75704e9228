"""Values and state on devices, and the running of graphs: at once, or recorded in a trace."""
