/* The miniature kernel's one module. */
#include "mini.h"

struct widget {
	struct file *owner;
	short level;
};

noinline int widget_level(struct widget *widget)
{
	return widget->level;
}

noinline int widget_ioctl(struct widget *widget, int command)
{
	audit(command);
	return widget->owner->f_mode + widget_level(widget);
}
