# Builds a static library, a shared one and the example, in build/, for the target @TARGET@.
# To build for another machine, name its compiler: make CC=aarch64-linux-gnu-gcc

NAME := @NAME@
RUNTIME := @RUNTIME@
KERNELS := @KERNELS@

BUILD ?= build
CFLAGS ?= -O2 -Wall -Wextra
override CFLAGS += -std=c99 -fPIC -pthread
# Recent Android devices have pages of 16 KiB.
override LDFLAGS += -pthread -Wl,-z,max-page-size=16384
override LDLIBS += -l@LIBRARIES@

HEADERS := $(NAME).h $(wildcard runtime/*.h)
OBJECTS := $(BUILD)/$(NAME).o $(RUNTIME:%=$(BUILD)/runtime/%.o) $(KERNELS)

.PHONY: all clean

all: $(BUILD)/lib$(NAME).a $(BUILD)/lib$(NAME).so $(BUILD)/example

$(BUILD)/%.o: %.c $(HEADERS)
	@mkdir -p $(@D)
	$(CC) $(CPPFLAGS) $(CFLAGS) -c $< -o $@

$(BUILD)/lib$(NAME).a: $(OBJECTS)
	$(RM) $@
	$(AR) rcs $@ $^

$(BUILD)/lib$(NAME).so: $(OBJECTS)
	$(CC) $(CFLAGS) $(LDFLAGS) -shared -Wl,-soname,$(@F) $^ $(LDLIBS) -o $@

$(BUILD)/example: $(BUILD)/example.o $(BUILD)/lib$(NAME).a
	$(CC) $(CFLAGS) $(LDFLAGS) $^ $(LDLIBS) -o $@

clean:
	$(RM) $(filter-out $(KERNELS),$(OBJECTS)) $(BUILD)/lib$(NAME).* $(BUILD)/example $(BUILD)/example.o
