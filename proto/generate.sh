#!/bin/sh
# Writes the stubs under the folder given, as eigenstream/proto/service_pb2.py and .pyi.
# The generator is old on purpose: stubs load only on a protobuf at least as new as it.
set -eu
tools=build/protoc
if ! "$tools/bin/python" -c 'import grpc_tools' 2>/dev/null; then
    python3 -m venv "$tools"
    "$tools/bin/pip" install -q grpcio-tools==1.80.0
fi
mkdir -p "$1"
"$tools/bin/python" -W ignore -m grpc_tools.protoc -Ieigenstream/proto=proto \
    --python_out="$1" --pyi_out="$1" eigenstream/proto/service.proto
