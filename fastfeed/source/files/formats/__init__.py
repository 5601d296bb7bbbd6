"""Only old import paths remain here."""  # MOVED
