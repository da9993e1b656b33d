//! `WalHealthy` and `FailoverSafe`: whether the slot endangers the disk, and whether it would survive a failover.

pub(crate) mod failover;
pub(crate) mod wal;
