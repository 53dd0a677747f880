"""One module per dataset layout."""

from ugg4d.data.readers import (
    dl3dv,
    generic,
    kitti,
    omniworld,
    pointodyssey,
    realestate10k,
    scannetpp,
    seven_scenes,
    sintel,
    spatialvid,
    tartanair,
    tum,
    vkitti2,
)

NATIVE_LAYOUTS = (
    realestate10k.LAYOUT,
    dl3dv.LAYOUT,
    tartanair.LAYOUT,
    vkitti2.LAYOUT,
    scannetpp.LAYOUT,
    omniworld.LAYOUT,
    spatialvid.LAYOUT,
    pointodyssey.LAYOUT,
    seven_scenes.LAYOUT,
    sintel.LAYOUT,
    tum.BONN,
    tum.TUM,
    kitti.LAYOUT,
)
LAYOUTS = {layout.name: layout for layout in (*NATIVE_LAYOUTS, generic.CLIPS, generic.VIDEOS)}
