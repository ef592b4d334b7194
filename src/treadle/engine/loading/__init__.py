"""From a source to a running model. `load.py` calls the others in this order.

setup           the options of `load`, checked
device_choice   which device and back end they mean
blueprint       the files, opened and traced
placement       what the model needs there, and how its back end is built; `rank_placement` too
budget          how the memory is divided
"""
