"""Model families, one file each in `families`, and the parts that they share."""
