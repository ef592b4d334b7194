from treadle.architectures.loading import revision as revision  # TEMPORARY
