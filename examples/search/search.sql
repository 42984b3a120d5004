-- This runs once.
CREATE VIRTUAL TABLE paragraphs USING fts5(licence UNINDEXED, text, tokenize = porter);
INSERT INTO paragraphs
SELECT substr(file.name, length('/usr/share/common-licenses/') + 1), part.value
FROM fsdir('/usr/share/common-licenses') AS file,
     json_each('[' || replace(json_quote(CAST(file.data AS TEXT)), '\n\n', '","') || ']') AS part
WHERE file.mode & 0xf000 = 0x8000;
CREATE TABLE request (word TEXT);

-- The snapshot is taken at this read, and each client gets a clone from here on.
.separator "\037" " "
.import /dev/stdin request

.separator ": " "\n"
SELECT licence, replace(snippet(paragraphs, 1, '[', ']', '...', 12), char(10), ' ')
FROM paragraphs((SELECT '"' || ifnull(group_concat(replace(word, '"', '""'), '" "'), '') || '"' FROM request))
ORDER BY rank, licence LIMIT 3;
