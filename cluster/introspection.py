"""gRPC's standard health and reflection services, so that probes and grpcurl need no files."""

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection


class Health:
    def __init__(self, server: grpc.aio.Server, service: ServiceDescriptor) -> None:
        self.serving = False
        self._names = ("", service.full_name)
        self._servicer = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)
        reflection.enable_server_reflection([service.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def set_serving(self, serving: bool) -> None:
        self.serving = serving
        response = health_pb2.HealthCheckResponse
        for name in self._names:
            await self._servicer.set(name, response.SERVING if serving else response.NOT_SERVING)
