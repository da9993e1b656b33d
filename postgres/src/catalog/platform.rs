//! Tells which managed service a server belongs to.

/// A [`Platform`](outbox_model::Platform) or NULL, by the settings that each service adds to PostgreSQL.
///
/// Roles would not do, since a dump takes them along. `pg_settings` lists no setting that a user has made up.
pub(super) const PLATFORM: &str = "(SELECT CASE WHEN platform = 'Rds'
        AND EXISTS (SELECT FROM pg_proc WHERE proname = 'aurora_version') THEN 'Aurora' ELSE platform END
    FROM pg_settings JOIN (VALUES ('alloydb', 'AlloyDb'), ('azure', 'Azure'), ('cloudsql', 'CloudSql'),
        ('neon', 'Neon'), ('rds', 'Rds'), ('supautils', 'Supabase')) AS marks (prefix, platform)
        ON prefix = split_part(name, '.', 1)
    ORDER BY prefix LIMIT 1)";
