/*
 * Preloaded into hookbench, this makes every device's counters move only once
 * a second, as those of bnxt and tg3 do. It says on stderr that it is in force.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/rtnetlink.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

#define DEVICES 256

static struct {
	time_t second;
	struct rtnl_link_stats64 counters;
} last[DEVICES];

static void make_stale(struct nlmsghdr *message)
{
	struct if_stats_msg *stats = NLMSG_DATA(message);
	int left = NLMSG_PAYLOAD(message, sizeof(*stats)), slot = stats->ifindex % DEVICES;

	for (struct rtattr *item = (void *)(stats + 1); RTA_OK(item, left); item = RTA_NEXT(item, left)) {
		size_t bytes = offsetof(struct rtnl_link_stats64, rx_errors);

		if (item->rta_type != IFLA_STATS_LINK_64)
			continue;
		if (!last[slot].second)
			fputs("the counters are stale\n", stderr);
		if (last[slot].second != time(NULL))
			memcpy(&last[slot].counters, RTA_DATA(item), bytes);
		last[slot].second = time(NULL);
		memcpy(RTA_DATA(item), &last[slot].counters, bytes);
	}
}

ssize_t recvfrom(int socket, void *buffer, size_t room, int flags, struct sockaddr *from,
		 socklen_t *from_length)
{
	__typeof__(recvfrom) *real = dlsym(RTLD_NEXT, "recvfrom");
	ssize_t length = real(socket, buffer, room, flags, from, from_length);
	struct nlmsghdr *message = buffer;

	if (from && length > 0 && length <= room && from->sa_family == AF_NETLINK &&
	    NLMSG_OK(message, length) && message->nlmsg_type == RTM_NEWSTATS)
		make_stale(message);
	return length;
}
