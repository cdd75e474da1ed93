#!/bin/sh
# Creates the namespace TEMPORAL_NAMESPACE with Perdure's search attributes. Running it again changes nothing.
set -eu

# The server listens before it serves, and takes some seconds to know of a new namespace.
patiently() {
  tries=60
  until "$@"; do
    tries=$((tries - 1))
    [ "$tries" -gt 0 ] || exit 1
    sleep 1
  done
}

create_namespace() {
  temporal operator namespace describe -n "$TEMPORAL_NAMESPACE" >/dev/null 2>&1 ||
    temporal operator namespace create -n "$TEMPORAL_NAMESPACE" --retention 720h
}

patiently create_namespace
patiently temporal operator search-attribute create -n "$TEMPORAL_NAMESPACE" \
  --name PerdureState --type Keyword --name PerdureGraph --type Keyword
