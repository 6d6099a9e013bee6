// A client of the inventory, around the code that buf generates.

import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { credentials, Metadata, type ServiceError, status } from "@grpc/grpc-js";

import type { Instance } from "../gen/gpufleet/inventory/v1/instance.js";
import {
  InventoryServiceClient,
  ListInstancesRequest,
  type ListInstancesResponse,
  WatchInstancesRequest,
  type WatchInstancesResponse,
} from "../gen/gpufleet/inventory/v1/inventory_service.js";

const TIMEOUT_MS = 15_000;
const RETRY_MS = 1_000;

export interface Settings {
  server: string;
  token?: string;
  /** Uses TLS, and trusts the system's authorities. */
  tls?: boolean;
  /** Uses TLS, and trusts the authority in this file. */
  caCert?: string;
}

export type Filters = Partial<Pick<ListInstancesRequest, "fleet" | "vendor" | "gpu" | "driver">>;

export class Inventory {
  readonly #stub: InventoryServiceClient;
  readonly #metadata = new Metadata();

  constructor({ server, token, tls, caCert }: Settings) {
    const security =
      tls || caCert ? credentials.createSsl(caCert ? readFileSync(caCert) : null) : credentials.createInsecure();
    this.#stub = new InventoryServiceClient(server, security, {
      "grpc.enable_http_proxy": 0,
      "grpc.max_reconnect_backoff_ms": 2_000,
      // Without pings, a watch would wait for ever on a connection that died silently.
      "grpc.keepalive_time_ms": 20_000,
    });
    if (token) this.#metadata.set("authorization", `Bearer ${token}`);
  }

  close(): void {
    this.#stub.close();
  }

  /** Every instance that passes the filters, in order of name. */
  async *list(filters: Filters = {}, pageSize = 1000): AsyncGenerator<Instance> {
    const request = ListInstancesRequest.create({ ...filters, pageSize });
    do {
      const page = await this.#page(request);
      yield* page.instances;
      request.pageToken = page.nextPageToken;
    } while (request.pageToken);
  }

  /** The fleet and then each change. Once it has begun, it resumes after every lost connection. */
  async *watch(filters: Filters, onDisconnect: (error: ServiceError) => void): AsyncGenerator<WatchInstancesResponse> {
    const request = WatchInstancesRequest.create(filters);
    let state: "new" | "connected" | "lost" = "new";
    for (;;) {
      const steps = this.#stub.watchInstances(request, this.#metadata);
      try {
        for await (const step of steps as AsyncIterable<WatchInstancesResponse>) {
          state = "connected";
          // A reset voids the old place, and its token is empty until the fleet is whole again.
          if (step.reset || step.synced) request.resumeToken = step.resumeToken;
          yield step;
        }
      } catch (thrown) {
        const error = thrown as ServiceError;
        if (state === "new" || !isPassing(error)) throw error;
        if (state === "connected") onDisconnect(error);
        state = "lost";
      } finally {
        steps.cancel();
      }
      await sleep(RETRY_MS * (0.5 + Math.random()));
    }
  }

  #page(request: ListInstancesRequest): Promise<ListInstancesResponse> {
    return new Promise((resolve, reject) => {
      const deadline = Date.now() + TIMEOUT_MS;
      this.#stub.listInstances(request, this.#metadata, { deadline }, (error, page) =>
        error ? reject(error) : resolve(page),
      );
    });
  }
}

/** RESOURCE_EXHAUSTED is a busy inventory. grpc-js calls some broken connections CANCELLED or INTERNAL. */
function isPassing({ code }: ServiceError): boolean {
  return [status.UNAVAILABLE, status.RESOURCE_EXHAUSTED, status.CANCELLED, status.INTERNAL].includes(code);
}
