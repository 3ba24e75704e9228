"""Pictures with boxes around their objects, in the forms that labelling tools write."""
