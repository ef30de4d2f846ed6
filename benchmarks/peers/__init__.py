"""What users would run in place of vggnet, on the same weights."""
