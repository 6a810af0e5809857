from edgenas.spaces.workload import HEAD_WORK_FAMILIES, WORK_FAMILIES, ConvShape, WorkCounter


def test_resize_and_concat_count_only_in_the_head_workload():
    work = WorkCounter(8)
    work.add_conv(ConvShape(8, 16, 3, 1, 1, 1), (4, 4))
    backbone_workload = work.get_backbone_workload((4, 4))
    work.add_pass("resize", 16, (8, 8))
    work.add_pass("concat", 32, (8, 8))
    assert work.get_backbone_workload((4, 4)) == backbone_workload
    assert len(backbone_workload) == len(WORK_FAMILIES)
    assert len(work.get_head_workload()) == len(HEAD_WORK_FAMILIES)
    assert work.get_head_workload()[len(WORK_FAMILIES) :] == [1, 16 * 64, 1, 32 * 64]
