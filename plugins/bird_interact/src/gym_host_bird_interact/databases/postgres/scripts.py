"""The SQL with which the plugin prepares and inspects its databases."""

from collections.abc import Sequence

_USER_SCHEMA = "nspname !~ '^pg_' AND nspname <> 'information_schema'"


def _build_revoke_sql(functions: str) -> str:
    return f"""
        FOR item IN SELECT oid::regprocedure AS name FROM pg_proc
                    WHERE pronamespace = 'pg_catalog'::regnamespace AND proname ~ '^({functions})$'
        LOOP
            EXECUTE format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', item.name);
        END LOOP;
    """


def build_prepare_base_sql(owner: str) -> str:
    """Return SQL that transfers all objects to `owner` and revokes functions with effects outside the database.

    Objects are altered individually: REASSIGN OWNED rejects the bootstrap superuser, and would also transfer the
    templates.
    """
    return f"""
    DO $$
    DECLARE item record;
    BEGIN
        FOR item IN
            SELECT replace(described.type, 'composite ', '') AS kind, described.identity
            FROM (
                SELECT tableoid, oid, oid FROM pg_namespace
                UNION ALL SELECT tableoid, oid, relnamespace FROM pg_class
                          WHERE relkind IN ('r', 'p', 'v', 'm', 'S', 'c')
                UNION ALL SELECT tableoid, oid, typnamespace FROM pg_type WHERE typtype IN ('e', 'd', 'r')
                UNION ALL SELECT tableoid, oid, pronamespace FROM pg_proc
                UNION ALL SELECT tableoid, oid, stxnamespace FROM pg_statistic_ext
            ) AS object (catalog, id, namespace)
            JOIN pg_namespace ON pg_namespace.oid = object.namespace AND {_USER_SCHEMA},
            LATERAL pg_identify_object(object.catalog, object.id, 0) AS described
            WHERE NOT EXISTS (  -- an extension's parts stay, and a column's sequence follows its table
                SELECT FROM pg_depend WHERE classid = object.catalog AND objid = object.id AND objsubid = 0
                AND (deptype IN ('e', 'i') OR deptype = 'a' AND described.type = 'sequence')
            )
        LOOP
            EXECUTE format('ALTER %s %s OWNER TO {owner}', replace(item.kind, ' object', ''), item.identity);
        END LOOP;
        {_build_revoke_sql("pg_(try_)?advisory_.*|pg_(cancel|terminate)_backend|pg_logical_emit_message")}
    END $$
    """


FREEZE = f"""
    DO $$
    DECLARE item record;
    BEGIN
        FOR item IN SELECT nspname FROM pg_namespace WHERE {_USER_SCHEMA}
        LOOP
            EXECUTE format('GRANT USAGE ON SCHEMA %I TO PUBLIC', item.nspname);
            EXECUTE format('GRANT SELECT ON ALL TABLES IN SCHEMA %I TO PUBLIC', item.nspname);
            EXECUTE format('GRANT SELECT ON ALL SEQUENCES IN SCHEMA %I TO PUBLIC', item.nspname);
        END LOOP;
        {_build_revoke_sql("set_config|setseed|pg_notify|lo_.*|lowrite")}
    END $$
"""
"""Grants read access to everything, and revokes functions that bypass a read-only transaction or DISCARD ALL."""

_FIRST_USER_OID = 16384
_ON_BUILT_IN_TYPES = f"""
    oid >= {_FIRST_USER_OID} AND oprleft < {_FIRST_USER_OID} AND oprright < {_FIRST_USER_OID}
    AND oprname IN (SELECT oprname FROM pg_catalog.pg_operator WHERE oid < {_FIRST_USER_OID})
    AND pg_catalog.pg_get_userbyid(oprowner) = session_user
"""


def build_drop_shadowing_sql(routines: Sequence[str]) -> str:
    """Return SQL that drops objects that shadow stored tables, or built-in operators and functions.

    Routines named in `routines` are kept. The names are not escaped, so they must contain only word characters.
    """
    kept_routines = ",".join(f'"{name}"' for name in routines)
    return f"""
    SET LOCAL search_path = pg_catalog;
    DO $$
    DECLARE item record;
    BEGIN
        FOR item IN
            SELECT relname, CASE relkind WHEN 'v' THEN 'VIEW' WHEN 'S' THEN 'SEQUENCE' ELSE 'TABLE' END AS kind
            FROM pg_catalog.pg_class
            WHERE relnamespace = pg_catalog.pg_my_temp_schema() AND relkind IN ('r', 'p', 'v', 'S')
            AND relname IN (SELECT relname FROM pg_catalog.pg_class WHERE relpersistence <> 't')
        LOOP
            EXECUTE pg_catalog.format('DROP %s IF EXISTS pg_temp.%I CASCADE', item.kind, item.relname);
        END LOOP;
        FOR item IN SELECT oid::pg_catalog.regoperator AS name FROM pg_catalog.pg_operator WHERE {_ON_BUILT_IN_TYPES}
        LOOP
            EXECUTE pg_catalog.format('DROP OPERATOR %s CASCADE', item.name);
        END LOOP;
        FOR item IN
            SELECT oid::pg_catalog.regprocedure::pg_catalog.text AS name FROM pg_catalog.pg_proc AS own
            WHERE oid >= {_FIRST_USER_OID} AND pg_catalog.pg_get_userbyid(proowner) = session_user
            AND proname <> ALL ('{{{kept_routines}}}')
            AND EXISTS (SELECT FROM pg_catalog.pg_proc WHERE proname = own.proname AND oid < {_FIRST_USER_OID})
        LOOP
            EXECUTE pg_catalog.format('DROP ROUTINE IF EXISTS %s CASCADE', item.name);
        END LOOP;
    END $$
    """


MAY_HAVE_SHADOWS = f"""
    RESET search_path;
    SELECT pg_catalog.pg_my_temp_schema() OPERATOR(pg_catalog.<>) 0
    OR EXISTS (SELECT FROM pg_catalog.pg_operator WHERE oid OPERATOR(pg_catalog.>=) {_FIRST_USER_OID})
    OR EXISTS (SELECT FROM pg_catalog.pg_proc WHERE oid OPERATOR(pg_catalog.>=) {_FIRST_USER_OID})
"""

OBJECTS = f"""
    SET LOCAL search_path = pg_catalog;
    WITH schema AS (SELECT oid, nspname FROM pg_namespace WHERE {_USER_SCHEMA}),
    relation AS (
        SELECT pg_class.oid, relkind, format('%I.%I', nspname, relname) AS name
        FROM pg_class JOIN schema ON schema.oid = relnamespace WHERE relkind IN ('r', 'p', 'v', 'm', 'c', 'S')
    ),
    routine AS (SELECT pg_proc.* FROM pg_proc JOIN schema ON schema.oid = pronamespace)
    SELECT CASE relkind WHEN 'v' THEN 'view' WHEN 'm' THEN 'view' WHEN 'c' THEN 'type' WHEN 'S' THEN 'sequence'
           ELSE 'table' END, name FROM relation
    UNION ALL SELECT 'materialized', name FROM relation WHERE relkind = 'm'
    UNION ALL SELECT 'schema', nspname::text FROM schema
    UNION ALL SELECT 'column', concat_ws(' ', name, attname, format_type(atttypid, atttypmod), attnotnull, attidentity,
                                         pg_get_expr(adbin, adrelid))
              FROM pg_attribute JOIN relation ON relation.oid = attrelid AND relkind IN ('r', 'p', 'c')
              LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) WHERE attnum > 0 AND NOT attisdropped
    UNION ALL SELECT 'index', concat_ws(' ', indisunique, substring(pg_get_indexdef(indexrelid) FROM ' ON .*'))
              FROM pg_index JOIN relation ON relation.oid = indrelid
    UNION ALL SELECT 'constraint', concat_ws(' ', conrelid::regclass, contypid::regtype, pg_get_constraintdef(c.oid))
              FROM pg_constraint AS c JOIN schema ON schema.oid = connamespace
    UNION ALL SELECT 'trigger', concat_ws(' ', name, tgtype, tgenabled)
              FROM pg_trigger JOIN relation ON relation.oid = tgrelid WHERE NOT tgisinternal
    UNION ALL SELECT 'type', concat_ws(' ', t.oid::regtype, typbasetype::regtype,
                     ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder))
              FROM pg_type AS t JOIN schema ON schema.oid = typnamespace WHERE typtype IN ('e', 'd', 'r')
    UNION ALL SELECT 'routine', concat_ws(' ', oid::regprocedure, prorettype::regtype) FROM routine
    UNION ALL SELECT 'code', concat_ws(' ', proname, prosrc, pg_get_function_sqlbody(oid)) FROM routine
"""
