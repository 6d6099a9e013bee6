// Lists or watches the fleet, as one JSON object a line.

import { parseArgs } from "node:util";

import { type Instance, InstanceStatus } from "../gen/gpufleet/inventory/v1/instance.js";
import { type Filters, Inventory } from "./inventory.js";

const USAGE = `Usage: main.js list|watch [--server HOST:PORT] [--tls] [--ca-cert FILE] [--page-size N]
                          [--fleet NAME] [--vendor NAME] [--gpu NAME] [--driver VERSION]
The token is read from GPUFLEET_TOKEN.`;

function print(value: object): void {
  console.log(JSON.stringify(value));
}

function summary({ id, name, status, gpuDriver, info }: Instance): object {
  const gpus = info?.accelerators.map((gpu) => gpu.name);
  return { id, name, status: InstanceStatus[status], driver: gpuDriver?.version, gpus };
}

async function list(inventory: Inventory, filters: Filters, pageSize: number): Promise<void> {
  for await (const instance of inventory.list(filters, pageSize)) print(summary(instance));
}

async function watch(inventory: Inventory, filters: Filters): Promise<void> {
  for await (const step of inventory.watch(filters, (error) => console.error(`${error.message}. Trying again.`))) {
    if (step.reset) print({ reset: true });
    for (const id of step.removedIds) print({ removed: id });
    for (const instance of step.instances) print(summary(instance));
  }
}

function readArguments() {
  try {
    const text = { type: "string" } as const;
    const { values, positionals } = parseArgs({
      allowPositionals: true,
      options: {
        server: { ...text, default: process.env.GPUFLEET_SERVER || "127.0.0.1:7411" },
        tls: { type: "boolean" },
        "ca-cert": { ...text, default: process.env.GPUFLEET_CA_CERT },
        "page-size": { ...text, default: "1000" },
        fleet: text,
        vendor: text,
        gpu: text,
        driver: text,
      },
    });
    const command = positionals.join(" ");
    if (command !== "list" && command !== "watch") throw new Error("Say list or watch.");
    if (!/^[1-9][0-9]{0,8}$/.test(values["page-size"])) throw new Error("--page-size takes a number above 0.");
    return { command, ...values };
  } catch (error) {
    console.error(`${(error as Error).message}\n${USAGE}`);
    process.exit(2);
  }
}

const { command, server, tls, "ca-cert": caCert, "page-size": pageSize, ...filters } = readArguments();
try {
  const inventory = new Inventory({ server, tls, caCert, token: process.env.GPUFLEET_TOKEN?.trim() });
  await (command === "list" ? list(inventory, filters, Number(pageSize)) : watch(inventory, filters));
  inventory.close();
} catch (error) {
  console.error((error as Error).message);
  process.exit(1);
}
