#!/bin/sh
# Writes random secrets to a new file that only you can read. Usage: sh deploy/make-secrets.sh [FILE]
set -euC
umask 077
for name in KVMESH_API_KEY KVMESH_ADMIN_KEY KVMESH_CLUSTER_SECRET RAY_AUTH_TOKEN REDIS_PASSWORD \
  GRAFANA_PASSWORD; do
  echo "$name=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"
done >"${1:-.env}"
