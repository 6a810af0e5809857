import pytest

from edgenas import EdgenasError
from edgenas.spaces.requirements import FeatureMap, select_feature_maps


def test_select_feature_maps_returns_the_last_map_of_each_stride():
    maps = [FeatureMap(8, 4, (8, 8)), FeatureMap(16, 8, (4, 4)), FeatureMap(24, 8, (4, 4))]
    assert select_feature_maps(maps, [8, 4]) == [maps[2], maps[0]]
    with pytest.raises(EdgenasError, match="no stage with output stride 2"):
        select_feature_maps(maps, [2])
