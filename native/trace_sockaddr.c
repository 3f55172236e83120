/* Socket addresses, whose layout depends on their family and their length. */
#include "trace.h"
#include <arpa/inet.h>

static void write_internet(Writer *writer, int family, Bytes bytes, size_t address_at)
{
	char text[INET6_ADDRSTRLEN] = "";

	inet_ntop(family, bytes.data + address_at, text, sizeof(text));
	PUT_MEMBER(writer, "port", ntohs(number_at(bytes, 2, 2)));
	KEY(writer, "addr");
	if (is_json(writer))
		write_string(writer, (Bytes){(u8 *)text, strlen(text)});
	else
		put(writer->out, text, strlen(text));
}

static void write_unix(Writer *writer, Bytes path)
{
	if (path.data[0]) {
		KEY(writer, "path");
		write_string(writer, until_nul(path));
	} else {
		KEY(writer, "abstract");
		write_string(writer, slice(path, 1, path.size));
	}
}

void write_sockaddr(Writer *writer, const Node *node, Bytes bytes)
{
	Piece room;

	/* The kernel reports an address's full length, but writes only as much as fits. */
	if (next_piece(captures_of(writer, node->step), &room) && room.state == CAPTURE_OK &&
	    bytes.size > number_at(room.bytes, 0, 4)) {
		bytes.size = number_at(room.bytes, 0, 4);
		writer->truncated = true;
	}
	if (bytes.size < 2) {
		PUT(writer->out, "{}");
		return;
	}
	u64 family = number_at(bytes, 0, 2);

	PUT(writer->out, "{");
	FIRST_KEY(writer, "family");
	write_name_or_number(writer, node, family);
	if (family == AF_INET && bytes.size >= 8) {
		write_internet(writer, AF_INET, bytes, 4);
	} else if (family == AF_INET6 && bytes.size >= 24) {
		write_internet(writer, AF_INET6, bytes, 8);
		if (bytes.size >= 28 && number_at(bytes, 24, 4))
			PUT_MEMBER(writer, "scope_id", number_at(bytes, 24, 4));
	} else if (family == AF_UNIX && bytes.size > 2) {
		write_unix(writer, slice(bytes, 2, bytes.size));
	} else if (family == AF_NETLINK && bytes.size >= 12) {
		PUT_MEMBER(writer, "pid", number_at(bytes, 4, 4));
		PUT_MEMBER(writer, "groups", number_at(bytes, 8, 4));
	} else if (bytes.size > 2) {
		KEY(writer, "data");
		write_string(writer, slice(bytes, 2, bytes.size));
	}
	PUT(writer->out, "}");
}
