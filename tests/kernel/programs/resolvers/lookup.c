/* Prints an IPv4 address of each name, or "-". Fails if it cannot list the interfaces. */
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <stdio.h>

int main(int count, char **names) {
    for (int i = 1; i < count; i++) {
        struct addrinfo *found = NULL;
        getaddrinfo(names[i], "7000", NULL, &found);
        while (found && found->ai_family != AF_INET) found = found->ai_next;
        puts(found ? inet_ntoa(((struct sockaddr_in *)found->ai_addr)->sin_addr) : "-");
    }
    struct ifaddrs *each;
    return getifaddrs(&each) || !each;
}
