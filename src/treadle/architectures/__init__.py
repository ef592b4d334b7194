"""Model families, one file each in `families`, and the parts that they share."""


def trace(config, tensors):  # TEMPORARY
    from treadle.architectures import families, loading

    family = families.REGISTERED.get(config.architecture) or families.built_in(config.architecture)
    return loading.Checkpoint(family, config, tensors, {}).trace()
