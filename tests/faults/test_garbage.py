"""Whatever one shim reports, the fleet is stored, listed and summed up."""

import random

from tests.support.faults.garbage import PAGES, nonsense
from tests.support.services import info_of


async def test_nonsense_from_one_shim_spoils_no_page(services, inventory):
    rogue, gateway = await services.peer("watch"), await services.gateway(inventory.address)
    await inventory.add(rogue.address, "rogue")
    for seed in range(3):
        rogue.report(info_of(hostname=f"sane-{seed}"))
        await inventory.when("rogue", lambda now, seed=seed: now.info.hostname == f"sane-{seed}")
        before = await inventory.get("rogue")
        rogue.report(nonsense(random.Random(seed)))
        await inventory.when("rogue", lambda now, before=before: now.revision > before.revision)
        for page in PAGES:
            reply = await gateway.http.get(page)
            assert reply.status_code == 200, (seed, page, reply.text)
