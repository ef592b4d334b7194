from treadle.checkpoints.contents import read_weight_files as read_weight_files  # TEMPORARY
