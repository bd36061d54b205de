-- A dump of a queue of format 1. Every later release must open it: do not regenerate it.
PRAGMA application_id = 1953656951;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE calls (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        state TEXT NOT NULL,
        function TEXT NOT NULL,
        stored_at REAL NOT NULL,
        payload BLOB NOT NULL
    );
INSERT INTO "calls" VALUES(1,'set_aside','shop.send',1800000000.0,CAST('{"version":1,"id":"6a60b7f9-d07d-4e48-accb-e09f488a7efe","function":"shop.send","args":["refused"],"kwargs":{},"stored_at":1800000000.0,"traceparent":"","failures":1,"not_before":1800000010.0,"reason":"failed 1 time, last: ConnectionError"}' AS BLOB));
INSERT INTO "calls" VALUES(2,'waiting','shop.send',1800000000.0,CAST('{"version":1,"id":"836bb2c4-fc1c-4655-8921-c08f9cf84ca6","function":"shop.send","args":["zoë",[1,2.5,null]],"kwargs":{"urgent":true},"stored_at":1800000000.0,"traceparent":"00-7daaf8854e63f3d6c490604416c0ab8c-17da0397960539fc-03","failures":0,"not_before":0.0,"reason":""}' AS BLOB));
CREATE TABLE totals (state TEXT PRIMARY KEY, calls INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "totals" VALUES('set_aside',1);
INSERT INTO "totals" VALUES('waiting',1);
CREATE INDEX calls_in_order ON calls (state, position, function);
CREATE INDEX calls_by_age ON calls (state, stored_at);
CREATE TRIGGER added AFTER INSERT ON calls BEGIN
        UPDATE totals SET calls = calls + 1 WHERE state = new.state;
    END;
CREATE TRIGGER removed AFTER DELETE ON calls BEGIN
        UPDATE totals SET calls = calls - 1 WHERE state = old.state;
    END;
CREATE TRIGGER moved AFTER UPDATE OF state ON calls BEGIN
        UPDATE totals SET calls = calls + (state = new.state) - (state = old.state);
    END;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('calls',2);
COMMIT;
