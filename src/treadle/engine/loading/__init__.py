"""From a source to a running model. `load.py` calls the others in this order.

setup           the options of `load`, checked
device_choice   the device that they mean; `torch_choice` has the settings for a GPU
traced       the files, opened and traced
placement       what the model needs there, and how its back end is built; also `torch_placement`
                and `rank_placement`
budget          how the memory is divided
promises        what the process's other models have been given of it
drafting        a draft model, for `speculate`
"""
