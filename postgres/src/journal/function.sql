CREATE OR REPLACE FUNCTION @journal@() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS @quote@
DECLARE
    entry text;
    counter text;
    inserted bigint;
    written_by xid8;
    positions regclass;
BEGIN
    IF TG_NAME = 'outbox_journal' THEN
        IF TG_OP = 'INSERT' THEN
            entry := CASE WHEN pg_relation_is_publishable(TG_RELID) THEN 'insert' ELSE 'unlogged' END;
            counter := 'outbox_operator.' || entry || '_' || TG_RELID;
            inserted := nullif(current_setting(counter, true), '');
            counter := set_config(counter, (coalesce(inserted, 0) + 1)::text, true);
            IF inserted IS NOT NULL THEN
                RETURN NULL;
            END IF;
            written_by := pg_current_xact_id();
        ELSE
            BEGIN
                written_by := CASE WHEN OLD *<> NEW THEN OLD.tx END;
                entry := 'update';
            EXCEPTION WHEN undefined_column OR data_exception THEN
            END;
        END IF;
        -- The application's write goes through even if the journal was dropped, renamed or given away.
        IF written_by IS NOT NULL AND has_schema_privilege(to_regnamespace(@schema_literal@), 'USAGE') THEN
            IF has_table_privilege(to_regclass(@journal_literal@), 'INSERT')
                AND NOT row_security_active(to_regclass(@journal_literal@)) THEN
                INSERT INTO @journal@ (position, tx, kind, relation) VALUES (0, written_by, entry, TG_RELID);
            END IF;
        END IF;
    -- The rest runs at commit, when the transaction holds all of its locks.
    ELSIF current_setting('transaction_read_only')::boolean THEN
        RETURN NULL;
    ELSIF NEW.kind IN ('insert', 'unlogged') THEN
        counter := 'outbox_operator.' || NEW.kind || '_' || NEW.relation;
        INSERT INTO @journal@ (kind, rows) VALUES ('commit', nullif(current_setting(counter, true), '')::bigint);
        counter := set_config(counter, '', true);
    ELSIF NEW.kind = 'commit' THEN
        positions := pg_get_serial_sequence(@journal_literal@, 'position');
        IF pg_trigger_depth() > 1 THEN
            -- SET CONSTRAINTS ALL IMMEDIATE ran this early, so it is put off again.
            EXECUTE format('SET CONSTRAINTS %I.%I DEFERRED', TG_TABLE_SCHEMA, TG_NAME);
            INSERT INTO @journal@ (position, kind, relation) VALUES (0, 'insert', 0);
        ELSIF NOT has_sequence_privilege(positions, 'SELECT') OR NEW.position < pg_sequence_last_value(positions) THEN
            -- Another transaction may have come between, and a deferred constraint may have waited for it.
            INSERT INTO @journal@ (kind) VALUES ('overtaken');
        END IF;
    END IF;
    RETURN NULL;
END
@quote@;
REVOKE ALL ON FUNCTION @journal@() FROM PUBLIC;
