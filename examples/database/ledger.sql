CREATE TABLE IF NOT EXISTS ledger (payee TEXT, amount INTEGER);
.import --csv /run/secrets/entries ledger
SELECT count(*) || ' entries' FROM ledger;
