"""From IR and a description of a device to a plan. Nothing here touches a device."""
