"""The stages of the pipeline. Each takes a typed batch, returns another, and modifies no argument.

    module          takes                 returns          runs in
    planning        records               BatchPlan        the runner's thread
    decoding        identified records    DecodedBatch     a worker
    classification  DecodedBatch          ClassifiedBatch  a worker
    serialization   ClassifiedBatch       BatchRows        a worker
    commit          BatchPlan, BatchRows  CommitResult     the runner's thread

Every element carries its `IdentifiedRecord`, and with it its image id, so no stage pairs two batches by
position. A batch is a list and not a mapping, because two files with one id are two inputs to account for.
Only the first and the last stage touch the tables, and no stage knows which source or process it serves.
"""
