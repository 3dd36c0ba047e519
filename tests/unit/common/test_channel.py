import numpy as np
import pytest

from salt_client.channel import Channel
from salt_common.errors import InputError


@pytest.mark.parametrize("settings", [{"loss_rate": 1}, {"loss_rate": 75}, {"loss_rate": np.nan}, {"noise": -1}])
def test_settings_out_of_range_are_rejected(settings):
    with pytest.raises(InputError, match=f"{next(iter(settings))} must be in"):
        Channel(**settings)
