//! The managed services on which a condition needs another verdict or remedy.

use std::fmt;

use outbox_crds::Reason;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Platform {
    AlloyDb,
    Aurora,
    Azure,
    CloudSql,
    Neon,
    Rds,
    Supabase,
}

impl Platform {
    /// Whether it can fail over, or replace its server, with no standby that a WAL sender serves.
    pub fn needs_no_standby(self) -> bool {
        self != Self::Azure
    }

    /// Whether its users may set `max_slot_wal_keep_size`.
    pub fn offers_wal_cap(self) -> bool {
        !matches!(self, Self::Azure | Self::Neon)
    }

    /// How `wal_level` becomes `logical`.
    pub fn wal_level_remedy(self) -> &'static str {
        match self {
            Self::AlloyDb => "Set the flag alloydb.logical_decoding to on.",
            Self::Aurora => {
                "Set rds.logical_replication = 1 in the cluster's parameter group, and reboot the writer."
            }
            Self::CloudSql => "Set the flag cloudsql.logical_decoding to on.",
            Self::Neon => "Enable logical replication in the project's settings.",
            Self::Rds => "Set rds.logical_replication = 1 in the parameter group, and reboot.",
            Self::Azure | Self::Supabase => Reason::WalLevelNotLogical.remedy(),
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::AlloyDb => "AlloyDB",
            Self::Aurora => "Aurora",
            Self::Azure => "Azure",
            Self::CloudSql => "Cloud SQL",
            Self::Neon => "Neon",
            Self::Rds => "RDS",
            Self::Supabase => "Supabase",
        })
    }
}
