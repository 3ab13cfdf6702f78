PLACE = "top"
