#!/bin/sh
# Creates or upgrades Temporal's two databases. Running it again changes nothing.
# temporal-sql-tool reads SQL_HOST, SQL_PORT, SQL_USER and SQL_PASSWORD.
set -eu

prepare() {
  temporal-sql-tool --plugin postgres12 --db "$1" create
  temporal-sql-tool --plugin postgres12 --db "$1" setup-schema -v 0.0
  temporal-sql-tool --plugin postgres12 --db "$1" update-schema -d "$SCHEMAS/$2/versioned"
}

prepare temporal temporal
prepare temporal_visibility visibility
